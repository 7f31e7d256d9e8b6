"""Plans for proposals, written into the test's folder."""

import json
from pathlib import Path

from scalability_report.proposal.budget import make_budget
from scalability_report.proposal.compose import compose
from scalability_report.proposal.plan_file import read_plan
from scalability_report.proposal.source import read_source
from scalability_report.render.terminal import format_document

#: The efficiencies are 100, 83.3, 71.4 and 50 %, so 16 GPUs are advised.
TIMES = "GPUs,Epoch time (s),Energy (Wh)\n4,100,40\n8,60,45\n16,35,50\n32,25,70\n"


def write_plan(*runs, table=TIMES, **keys):
    """Write times.csv and plan.toml. A key whose value is None is left out."""

    def lines(values):
        given = {key: value for key, value in values.items() if value is not None}
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]

    Path("times.csv").write_text(table, "utf-8")
    text = lines({"source": "times.csv", **keys})
    for run in runs:
        text += ["[[runs]]", *lines(run)]
    Path("plan.toml").write_text("\n".join(text), "utf-8")
    return Path("plan.toml")


def budget_of(*runs, **keys):
    plan = read_plan(write_plan(*runs, **keys))
    return make_budget(plan, read_source(plan.table))


def text_of(budget):
    """The whole document, with single plain spaces."""
    return " ".join(format_document(compose(budget)).split())
