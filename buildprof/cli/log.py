def log() -> None:
    raise NotImplementedError
