"""What a command's text tells about its inputs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcwdl.staging.effects import Effect
from hpcwdl.staging.prediction import predict_effects

TAR = Effect.INSPECT | Effect.ARCHIVE
FILES = {"/lists/all": "/in/a.gz\n/in/b.gz\n", "/in/run.sh": '#!/bin/sh\ngunzip "$1"\n'}


def effects(script, **env):
    return predict_effects(["bash", "-c", script], env, "/work", FILES.get)


@pytest.mark.parametrize(
    "script",
    [
        "gunzip /in/a.gz",
        "set -e\n/usr/bin/gzip -d \\\n '/in/a.gz' && echo done",
        "echo more >>/in/a.gz",
        'f="/in/a.gz"; if true; then gunzip "${f}"; fi',
        "export F=/in/a; echo x | tee -a $F.gz",
        'for f in /in/b.gz /in/a.gz; do bunzip2 "$f"; done',
        'all=(/in/b.gz\n "/in/a.gz"); for f in "${all[@]}"; do xz -d $f; done',
        'while read -r f; do gunzip "$f"; done < /lists/all',
        "cat /lists/all | xargs -n 1 -P 4 gunzip",
        "for f in $(cat /lists/all); do gunzip $f; done",
        "mv /in/a.gz mine; echo x >> mine",
        "mkdir d; ln -s /in/a.gz d; ln -s d/a.gz b; chmod +x b",
        "mv /in/b.gz /in/a.gz .; gunzip *.gz",
        "cd $(dirname /in/a.gz) && gunzip `basename /in/a.gz`",
        "find /in -name '*.gz' -exec gunzip {} \\;",
        "bash /in/run.sh /in/a.gz",
        "/in/run.sh /in/a.gz",
        "time bash -c 'gunzip $0 $1' - /in/a.gz",
        'gunzip "$IN"',
        "python3 <<'END'\nwith open('/in/a.gz', 'ab') as f: pass\nEND",
        """perl -e 'open(F, ">>", "/in/a.gz")'""",
        """Rscript -e 'cat("x", file="/in/a.gz", append=TRUE)'""",
        """perl -e 'open(F, ">>", $ARGV[1]); print F 1' /in/b.gz /in/a.gz""",
        "python3 - /in/a.gz <<END\npath = sys.argv[1]\nf = open(path, 'r+b')\nEND",
        "dd if=/dev/zero of=/in/a.gz conv=notrunc",
    ],
)
def test_a_command_that_needs_a_copy(script):
    assert Effect.EDIT in effects(script, IN="/in/a.gz").on("/in/a.gz")


@pytest.mark.parametrize(
    "script",
    [
        "gunzip -c /in/a.gz > a; gzip -dc /in/a.gz | gzip > b.gz; gzip a; gzip -t /in/a.gz",
        "cat /in/a.gz >> all 2>&1; echo /in/a.gz >> list",
        "tool /in/a.gz > $(basename /in/a.gz .gz).txt; gzip $(basename /in/a.gz .gz).txt",
        'f=/in/a.gz; cp $f ${f##*/}; gunzip "${f##*/}"',
        "# gunzip /in/a.gz\necho 'gunzip /in/a.gz'",
        "cat <<END > notes\ngunzip /in/a.gz\nEND",
        "ln -s /in/a.gz x; tool x > $(date).x; rm x; echo > x",
        "samtools index /in/a.gz; tar xzf /in/a.gz; stat -L /in/a.gz",
        "python3 -c \"open('out', 'w').write(open('/in/a.gz').read())\"",
        "(cd /in); gunzip a.gz",
        "tool < /in/a.gz | tee >(gzip > out.gz)",
    ],
)
def test_a_command_that_only_reads(script):
    assert effects(script).on("/in/a.gz") in Effect.SCRIPTED


@pytest.mark.parametrize(
    ("script", "path", "effect"),
    [
        ("mv /in/a x; rm /in/a; sed -i s/a/b/ /in/a; gzip -f /in/a", "/in/a", Effect.MOVE),
        ("ln /in/a x", "/in/a", Effect.LINK),
        ("gunzip /in/a.gz", "/in/a", Effect.MAKE),
        ("bwa index /in/a", "/in/a.bwt", Effect.EDIT),
        ("stat -c %s /in/a; tar czf x.tgz -C /in a; cp -r /in/a .", "/in/a", TAR),
        ("mkdir pack; mv /in/a /in/b pack; tar -czf pack.tgz pack", "/in/a", Effect.MOVE | TAR),
        ("mkdir d; mv /in/a d; grep -rl x d", "/in/a", Effect.MOVE | Effect.INSPECT),
        ("tar -cf a.tar -T /lists/all", "/in/a.gz", TAR),
        ("tar -cf a.tar --files-from=/lists/all", "/in/a.gz", TAR),
        ("python3 - /in/a <<END\nimport tarfile\nEND", "/in/a", Effect.INSPECT | Effect.SCRIPTED),
        ("cat > x.R <<END\nnormalizePath('/in/a')\nEND", "/in/a", Effect.INSPECT | Effect.SCRIPTED),
        ("/opt/index.py --ref=/in/a", "/in/a", Effect.SCRIPTED),
        ('f=/in/a; ls "${f%/*}"', "/in/a", Effect.AROUND),
        ("mv /in/d mine; echo >> mine/f", "/in/d/f", Effect.EDIT),
        ("mkdir /out/x; mkdir -p /out/y", "/out/x", Effect.MAKE),
    ],
)
def test_other_effects(script, path, effect):
    assert effects(script).on(path) == effect


PIECES = [
    *"$(){}[]<>|&;'\"`\\\n#=% */-",
    "<<",
    "${a",
    "done",
    "read a",
    "mv ",
    "gzip ",
    "find ",
    "for a in ",
    "xargs ",
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_any_text_can_be_read(pieces):
    assert Effect.EDIT in effects("gunzip /in/a.gz\n" + "".join(pieces)).on("/in/a.gz")
