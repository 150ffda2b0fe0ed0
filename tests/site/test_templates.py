import pytest

from hpcwdl.errors import BadInput
from hpcwdl.site.templates import render

VALUES = {"directives": ["--time=1"], "command": ["echo", "a b"]}


def test_a_site_s_template_extends_ours(write):
    text = (
        '{% extends "hpcwdl/array.sbatch.j2" %}\n'
        "{% block directives %}{{ super() }}#SBATCH --nice\n{% endblock %}\n"
        "{% block before %}umask 002\n{% endblock %}"
    )
    script = render("array.sbatch.j2", str(write(text, "array.sbatch.j2").parent), **VALUES)
    assert script.startswith("#!/bin/bash\n#SBATCH --time=1\n#SBATCH --nice\n")
    assert script.index("umask 002\n") < script.index("'a b'")


def test_only_pages_are_escaped(write):
    folder = str(write("{{ text }}", "page.html.j2").parent)
    write("{{ text }}", "script.j2")
    assert [render(name, folder, text="<") for name in ("page.html.j2", "script.j2")] == ["&lt;", "<"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n{{ nothing }}", "line 2: 'nothing' is undefined"),
        ("\n\n{% if %}", "line 3: Expected an expression"),
        ("{{ 1 / 0 }}", "line 1: division by zero"),
        ('{% extends "gone.j2" %}', "line 1: there is no template 'gone.j2'"),
        ('{% extends "array.sbatch.j2" %}', 'line 1: .* extends "hpcwdl/array.sbatch.j2"'),
    ],
)
def test_faults_give_file_and_line(write, text, message):
    path = write(text, "array.sbatch.j2")
    with pytest.raises(BadInput, match=f"{path}, {message}"):
        render(path.name, str(path.parent), **VALUES)
