"""Copies of metrics.jsonl for TensorBoard and for Weights & Biases. Only the first rank has them."""

import json
import secrets
import time
from contextlib import suppress

from errors import UserError, say
from run.nemo import run_name
from run.settings import Settings


class TensorBoard:
    """Writes the events itself: PyTorch's SummaryWriter would start a thread, and load TensorFlow where it is."""

    def __init__(self, s: Settings, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.event_type, folder = Event, s.folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        self.file = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log={"status": SessionLog.START})  # earlier files count only up to here

    def _write(self, **fields: object) -> None:
        self.file.write(self.event_type(wall_time=time.time(), **fields).SerializeToString())
        self.file.flush()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": key, "simple_value": x} for key, x in values.items()]})

    def close(self, failed: bool) -> None:
        self.file.close()


class WeightsAndBiases:
    """A run there cannot take steps back. So wandb.json remembers which run it is, and the last step that it got."""

    def __init__(self, s: Settings, step: int, nodes: int) -> None:
        import wandb

        self.memo, self.lost = s.folder / "wandb.json", False
        before = json.loads(self.memo.read_text()) if self.memo.exists() else {}
        self.id = s.wandb_run_id or (before.get("id") if step else None) or secrets.token_hex(4)
        self.sent = before["step"] if before.get("id") == self.id else 0
        try:
            self.run = wandb.init(
                project=s.wandb_project,
                id=self.id,
                name=run_name(s, nodes),
                group=s.wandb_group,
                job_type=s.wandb_job_type,
                config=vars(s),
                dir=s.folder,
                resume="allow",
            )
        except wandb.Error as error:
            raise UserError(
                f"--wandb-project {s.wandb_project}: {str(error).rstrip('.')}. To train regardless, add --no-wandb"
            ) from None

    def log(self, step: int, values: dict[str, float]) -> None:
        if self.lost or step <= self.sent:
            return
        try:
            self.run.log(values, step=step, commit=True)
        except Exception as error:  # a scheduler's SIGTERM ends the client's process too, and we have yet to save
            self.lost = True
            say(f"note: Weights & Biases gets nothing from step {step} on: {error!r}")
            return
        draft = self.memo.with_name(".draft")
        draft.write_text(json.dumps({"id": self.id, "step": step}))
        draft.replace(self.memo)

    def close(self, failed: bool) -> None:
        import wandb

        with suppress(Exception):
            self.run.finish(exit_code=int(failed))
        if self.lost:
            with suppress(Exception):
                wandb.teardown()  # or it would try again as Python exits
