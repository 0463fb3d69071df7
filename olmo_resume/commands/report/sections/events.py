"""What happened to a run, a line for each event."""

from typing import Any

from olmo_resume.commands.report.run import Run
from olmo_resume.commands.report.sections.spikes import describe_rollback
from olmo_resume.runs.timeline import Event, Launch


def facts(run: Run) -> dict[str, Any]:
    events = [
        {"step": event.step, "time": event.time, "event": event.event, "text": text}
        for launch in run.timeline.launches
        for event in launch.events
        if (text := _describe_event(event, launch))
    ]
    return {"events": events}


def _describe_event(event: Event, launch: Launch) -> str | None:
    match event.event:
        case "start":
            device = event.environment.get("device")
            return f"{event.ranks} rank(s)" + (f" on {device}" if device else "")
        case "resume" if launch.exact is False:
            return f"Not exact: {'; '.join(event.reasons) or 'its own check failed'}"
        case "resume":
            return "Exact" if launch.exact else "Not shown to be the same run"
        case "change":
            return "; ".join(str(at) for at in event.changes if at.kind != "operational")
        case "stage" if event.changes:
            return f"Stage {event.stage}: {'; '.join(map(str, event.changes))}"
        case "recovery":
            return event.cause
        case "data" | "audit":
            return event.detail
        case "check":
            return ": ".join(filter(None, [event.result, event.detail or event.cause]))
        case "rollback":
            return describe_rollback(event)
        case "skip" if event.batches:
            return f"Batches {event.batches[0]} to {event.batches[-1]}"
        case "damage":
            return event.detail or event.reason or "A checkpoint was damaged"
        case "stop":
            return ": ".join(filter(None, [event.state, event.reason]))
    return None
