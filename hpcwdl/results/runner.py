"""The runner of the shards that `submit --publish` adds."""

import os
import shlex
from functools import partial

from hpcwdl.attempt import Attempt
from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.results import manifest
from hpcwdl.results.by_label import FilesDiffer, LabelDelivery
from hpcwdl.results.layout import call_folder
from hpcwdl.results.output_files import OutputFinder
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder, plain_name
from hpcwdl.store.info import read_info
from hpcwdl.store.values import load_value


class PublishRunner:
    """Delivers a label's outputs as `outputs --by-label` does.

    It keeps what it has read of the manifest and of the run's records for the element's next shard. Both grow
    with the number of samples, so reading them for each would take quadratic time.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run, self._info = run, read_info(run)
        self.forget()

    def run(self, attempt: Attempt) -> None:
        try:
            outages.with_retries(self._publish, attempt)
        except FilesDiffer as error:
            command = ["hpcwdl", "outputs", self._run.path, "--partial", "--to", str(self._info.publish)]
            advice = f"replace it with `{shlex.join(command)} --by-label --overwrite`"
            if self._info.publish_layout != "labels":
                again = f"submit again with `--reuse {shlex.quote(self._run.path)} --overwrite`"
                raise _failure(f"{error}. Move what is there away and resubmit, or {again}") from None
            raise _failure(f"{error}. Move what is there away, or {advice}; then resubmit") from None
        except HpcwdlError as error:
            raise _failure(str(error)) from None
        except OSError as error:
            outages.reraise_outage(error)
            raise _failure(f"{error.filename or self._info.publish}: {error.strerror or error}") from None

    def forget(self) -> None:
        self._finder = OutputFinder(self._run, just_made=True)
        self._delivery = LabelDelivery(
            self._finder, str(self._info.publish), link=False, overwrite=self._info.overwrite
        )

    def _publish(self, attempt: Attempt) -> None:
        root, shard = str(self._info.publish), attempt.shard
        # `submit` made it. Without this, a folder that only the login node has would be made anew here.
        if not os.path.exists(f"{root}/{manifest.NAME}"):
            raise HpcwdlError(
                f"{root}/{manifest.NAME} was removed, or cannot be seen from {attempt.allocation.node}; "
                "resubmit makes it again, and `outputs --partial --by-label` can deliver from the login node"
            )
        author = plain_name(f"{self._info.token}.{shard.key}")
        folder_of = None
        if self._info.publish_layout == "calls":
            folder_of = partial(call_folder, set(map(plain_name, shard.details["unscattered"])))
        self._finder.expect_new_results()
        try:
            delivered = [
                self._delivery.deliver(label, outputs, folder_of, author)
                for label, outputs in load_value(self._run, shard.inputs["outputs"]).items()
            ]
        except Exception:
            self.forget()  # it may hold lines that did not reach the manifest
            raise
        attempt.outputs = {
            "files": sum(each.files for each in delivered),
            "size": sum(each.size for each in delivered),
        }


def _failure(reason: str) -> ShardError:
    return ShardError(ErrorType.OUTPUT, f"could not be published: {reason}")
