"""Report the schedule, layouts, waits, resources and instructions of a kernel."""

import argparse

from tilewright.cli import requests
from tilewright.runtime.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", metavar="OUT", help="also write a page that draws the pipeline")


def main(request: argparse.Namespace) -> None:
    from tilewright.tools.explain.report import report_on  # no other subcommand should pay for it

    variant = requests.variant_of(request)
    requests.refuse_overwriting_source(request, "--html", request.html)
    report = report_on(variant)
    if request.html is not None:
        write_atomically(request.html, report.to_html().encode())
    print(report.to_json() if request.json else report)
