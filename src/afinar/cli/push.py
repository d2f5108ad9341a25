"""`afinar push`."""

from afinar.api.push import PushOptions, PushReport, push
from afinar.cli.command import Command
from afinar.cli.text import printable, size


def render(report: PushReport) -> None:
    verb = "Would push" if report.dry_run else "Pushed"
    who = "private" if report.private else "public"
    commit = f", as commit {report.commit[:8]}" if report.commit else ""
    print(f"{verb} {size(report.size_bytes)} to {report.repo}, which is {who}{commit}")
    lists = {"files": report.files, "removed": report.removed, "not uploaded": report.not_carried}
    for title, names in lists.items():
        if names:
            print(f"  {title}: {printable(', '.join(names))}")


COMMAND = Command(PushOptions, push, render)
