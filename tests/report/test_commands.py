import io

from rich.console import Console

from buildprof.frontends.reading import read_command
from buildprof.report.commands import print_commands


def test_a_narrow_terminal_loses_no_column_of_the_differences():
    texts = ("trtexec --onnx=a.onnx --workspace=512", "polygraphy convert a.onnx -o a.engine")
    commands = [read_command(text, None) for text in texts]
    output = io.StringIO()
    print_commands(Console(file=output, width=60), commands)
    header = next(line for line in output.getvalue().splitlines() if "Setting " in line)
    assert header.rstrip().endswith("matter")
