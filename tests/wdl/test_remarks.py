"""Warnings about attributes that are misspelt, or lack a unit."""

import json

import pytest

import hpcwdl as api
from hpcwdl.wdl.attributes import Defaults, interpret

# As public pipelines and other engines' manuals have them.
OTHERS = """bootDiskSizeGb disk dx_instance_type dx_timeout noAddress conda backend zones max_cpu maxCpu
max_memory maxMemory cpuPlatform cpuMin memoryMin fpga nvidiaDriverVersion localization_optional boot_disk_gb
vm_size shortTask predefinedMachineType checkpointFile useDockerImageCache docker_user sge_queue queueArn"""


def said(wdl, attributes, inputs=""):
    """By `check`, and the same by `submit`."""
    wdl.notices.clear()
    wdl.prepare(f"task t {{\ninput {{ {inputs} }}\ncommand {{}}\nruntime {{ {attributes} }} }}", "1.0")
    api.check("main.wdl", notify=(checked := []).append)
    assert checked == wdl.notices
    return checked


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[("memroy", "memory"), ("Memory", "memory"), ("mem", "memory"), ("cup", "cpu"), ("cores", "cpu")],
        *[("time_minute", "time_minutes"), ("timeMinutes", "time_minutes"), ("dokcer", "docker")],
    ],
)
def test_a_misspelt_attribute_is_named(wdl, name, meant):
    expected = f"main.wdl:5: the runtime attribute {name} has no effect; did you mean {meant!r}?"
    assert said(wdl, f"{name}: 1") == [expected]


def test_no_false_alarms(wdl):
    others = " ".join(f"{name}: 1" for name in OTHERS.split())
    assert said(wdl, others) == []
    assert said(wdl, 'cpu: 2  cores: 2  time: "2h"  memory: 2000000000') == []


@pytest.mark.parametrize(
    ("attribute", "inputs", "words"),
    [
        ("time: 300", "", "main.wdl:5: time: 300 has no unit, and is read as hours"),
        ("timeout: n", 'String n = "3"', "timeout: 3 has no unit"),
        ("memory: 16", "", "main.wdl:5: memory: 16 has no unit, so it is read as bytes"),
        ('memory: "~{n * 1024}"', "Int n = 4", "memory: 4096 has no unit"),
    ],
)
def test_a_number_without_a_unit_gets_one_line(wdl, attribute, inputs, words):
    (line,) = said(wdl, attribute, inputs)
    assert words in line


def test_check_knows_a_time_by_its_type(wdl):
    file = wdl.write(
        "t.wdl", "version 1.0\ntask t { input { Int hours } command {} runtime { time: hours } }"
    )
    api.check(file, notify=wdl.notices.append)
    assert "t.wdl:2: time has no unit" in wdl.notices[0]


@pytest.mark.parametrize(("unit", "seconds"), [("minutes", 300), ("hours", 18_000)])
def test_the_site_can_say_which_unit_is_meant(unit, seconds):
    needs = interpret({"time": 5}, {}, {}, Defaults(time_unit=unit))
    assert (needs.request.time, needs.unitless) == (seconds, {})


def test_the_site_key_reaches_slurm(hpcwdl, slurm, wdl):
    wdl.write("t.wdl", "version 1.0\ntask t { command {} runtime { time: 5 } }")
    wdl.write("site.toml", '[defaults]\ntime_unit = "minutes"\n')
    shown = hpcwdl("submit", "t.wdl", "--site", "site.toml", "--dry-run")
    assert "--time=5\n" in shown.stdout and "no unit" not in shown.stderr


def test_a_value_that_is_known_only_later_is_remarked_once(hpcwdl, wdl):
    text = """version 1.0
    workflow w { call first  scatter (n in first.sizes) { call t { input: n = n } } }
    task first { command {} output { Array[Int] sizes = [8, 16] } }
    task t { input { Int n } command {} runtime { memory: n } }"""
    wdl.write("w.wdl", text)
    assert hpcwdl("submit", "w.wdl", "--dir", "run", "--wait").stderr.count("has no unit") == 1
    assert (
        "w.wdl:4: memory: 8 has no unit" in json.loads(hpcwdl("status", "run", "--json").stdout)["notes"][0]
    )


@pytest.mark.parametrize(("value", "lines"), [("true", 1), ("false", 0)])
def test_a_required_fpga_is_not_passed_over_in_silence(wdl, value, lines):
    wdl.prepare(f"task t {{ command {{}} requirements {{ fpga: {value} }} }}", "1.3")
    assert sum("main.wdl:2: hpcwdl does not ask Slurm for an FPGA" in line for line in wdl.notices) == lines
