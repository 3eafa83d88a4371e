"""Finding, with probe builds, the nodes behind a silent gap or a failure that names none."""
