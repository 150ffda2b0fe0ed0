"""A Tibanna job description, as its author wrote it."""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from hpcwdl.errors import did_you_mean
from hpcwdl.masking import MASK, is_secret_name, mask, url_secrets
from hpcwdl.model import CustomError, Json
from hpcwdl.readers.cells import plain
from hpcwdl.transfer.urls import is_url, redact

Language = Literal["shell", "snakemake", "wdl", "cwl"]
T = TypeVar("T")

SECRETS = ("password", "key_name")
CLOUD_ONLY = (
    *SECRETS,
    *("EBS_optimized", "root_ebs_size", "ebs_iops", "ebs_throughput", "ebs_type", "shutdown_min"),
    *("cloudwatch_dashboard", "spot_duration", "availability_zone", "security_group", "subnet"),
    *("use_benchmark", "additional_benchmarking_parameters", "public_postrun_json", "json_bucket", "email"),
    *("encrypt_s3_upload", "kms_key_id", "awsf_image", "ami_id", "ami_per_region"),
    *("disable_metrics_collection", "workflow_engine", "overwrite_input_extra"),
)
_LANGUAGES: dict[str, Language] = {
    "shell": "shell",
    "snakemake": "snakemake",
    **dict.fromkeys(("wdl", "wdl_v1", "wdl_draft2"), "wdl"),
    **dict.fromkeys(("cwl", "cwl_v1"), "cwl"),
}


class FieldError(ValueError):
    """A bad value in a job description. The message names its field."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}" if path else problem)


class Dependency(Struct, forbid_unknown_fields=True):
    """The jobs that must succeed before this one starts."""

    exec_arn: list[str] | str = []
    job_id: list[str] | str = []


class Args(Struct):
    """A description's `args`: what to run, its inputs, and where its outputs go."""

    output_S3_bucket: str
    language: str | None = None
    app_name: str | None = None
    app_version: str | float | None = None
    container_image: str | None = None
    command: str | list[str] | None = None
    cwl_directory_url: str | None = None
    cwl_directory_local: str | None = None
    cwl_main_filename: str | None = None
    cwl_child_filenames: list[str] | str = []
    cwl_version: str = "v1"
    singularity: bool = False  # a cluster has nothing else
    run_args: str = ""
    wdl_directory_url: str | None = None
    wdl_directory_local: str | None = None
    wdl_main_filename: str | None = None
    wdl_child_filenames: list[str] | str = []
    snakemake_directory_url: str | None = None
    snakemake_directory_local: str | None = None
    snakemake_main_filename: str | None = None
    snakemake_child_filenames: list[str] | str = []
    input_files: dict[str, Json] = {}
    secondary_files: dict[str, Json] = {}
    input_parameters: dict[str, Json] = {}
    input_env: dict[str, Json] = {}
    output_target: dict[str, Json] = {}
    secondary_output_target: dict[str, Json] = {}
    alt_cond_output_argnames: dict[str, list[str]] = {}
    dependency: Dependency | None = None
    custom_errors: list[CustomError] = []


class Config(Struct):
    """A description's `config`: the job's resources, its name and its log bucket."""

    log_bucket: str
    run_name: str | None = None
    instance_type: str | list[str] = []
    cpu: float = 0
    mem: float = 0
    mem_as_is: bool = False
    ebs_size: float | str = 0
    ebs_size_as_is: bool = False
    spot_instance: bool = False
    behavior_on_capacity_limit: Literal[
        "fail", "wait_and_retry", "retry_without_spot", "other_instance_types"
    ] = "fail"
    dependency: Dependency | None = None


class JobDescription(Struct):
    """One Tibanna job description, with the fields that hpcwdl uses."""

    args: Args
    config: Config
    jobid: str | None = None
    app_name: str | None = None
    dependency: Dependency | None = None
    custom_errors: list[CustomError] = field(default_factory=list)

    @property
    def language(self) -> Language:
        """The job's language. Without one, Tibanna takes CWL; here a WDL file alone makes it WDL."""
        args = self.args
        if args.language is None:
            return "wdl" if args.wdl_main_filename and not args.cwl_main_filename else "cwl"
        if args.language.lower() not in _LANGUAGES:
            near = did_you_mean(args.language, list(_LANGUAGES)) or f"; use one of {', '.join(_LANGUAGES)}"
            raise FieldError("args.language", f"{args.language!r} is not supported{near}")
        return _LANGUAGES[args.language.lower()]


def as_list(value: list[str] | str) -> list[str]:
    return [value] if isinstance(value, str) else value


def convert(value: Json, kind: type[T], path: str = "") -> T:
    """The value as a `kind`. Raises FieldError, naming the field under `path`."""
    try:
        return msgspec.convert(plain(value), kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        where = (path + inner.rstrip("`")).lstrip(".")
        if problem.startswith("Object missing required field"):
            raise FieldError(f"{where}.{problem.split('`')[1]}".lstrip("."), "is missing") from None
        raise FieldError(where, problem[0].lower() + problem[1:].replace("`", "")) from None


def without_blanks(section: Json) -> Json:
    """A section without the fields that are "", null or {}, which descriptions write for none."""
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value not in ("", None, {})}


def read_description(document: dict[str, Json]) -> JobDescription:
    sections = {name: without_blanks(document.get(name) or {}) for name in ("args", "config")}
    fields = without_blanks(document) | sections
    if isinstance(fields.get("jobid"), int):
        fields["jobid"] = str(fields["jobid"])
    description = convert(fields, JobDescription)
    # A YAML file's plain values stay untyped until the workflow says what they are.
    description.args.input_parameters = sections["args"].get("input_parameters", {})
    return description


def unused_fields(document: dict[str, Json]) -> tuple[list[str], list[str]]:
    """A description's cloud-only fields, and its unknown ones, each with the nearest known name."""
    cloud, unknown = [], []
    sections = (
        ("", document, JobDescription),
        ("args.", document["args"], Args),
        ("config.", document["config"], Config),
    )
    for prefix, section, kind in sections:
        for key in section:
            if key in CLOUD_ONLY:
                cloud.append(key)
            elif key not in kind.__struct_fields__ and not key.startswith("_"):
                near = did_you_mean(key, [*kind.__struct_fields__, *CLOUD_ONLY])
                unknown.append(prefix + key + (f" ({near[2:]})" if near else ""))
    return cloud, unknown


def public_record(document: dict[str, Json], secrets: list[str]) -> dict[str, Json]:
    """A description as the log bucket gets it. Of `input_env` it has only the names."""
    record = {section: mask(_without_secrets(document[section]), secrets) for section in ("args", "config")}
    args = record["args"]
    if variables := document["args"].get("input_env"):
        args["input_env"] = dict.fromkeys(variables, MASK)
    if parameters := args.get("input_parameters"):
        parameters |= {name: MASK for name in parameters if is_secret_name(name)}
    return record


def _without_secrets(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if key.lower() not in SECRETS}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        return redact(str(value)) if is_url(value) else mask(str(value), url_secrets(value))
    return plain(value)
