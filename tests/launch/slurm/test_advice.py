import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.errors import UserError
from minirlhf.slurm.advice import Request, place, propose
from minirlhf.slurm.cli import main
from minirlhf.slurm.nodes import parse_nodes
from minirlhf.slurm.units import parse_memory, parse_time
from tests.launch.slurm.samples import node


def read(**changes):
    return parse_nodes(node(**changes), "sample")[0]


def figures(node):
    return node.free_gpus, node.free_cpus, node.free_memory, node.locked_gpus


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4, 32, 256000, 0)),
        ({"CPUEfctv": 30, "MemSpecLimit": 6000}, (4, 30, 250000, 0)),
        ({"CPUAlloc": 32, "AllocTRES": "gres/gpu=1", "State": "ALLOCATED"}, (3, 0, 256000, 3)),
        ({"CPUAlloc": 1, "AllocMem": 256000}, (4, 31, 0, 4)),
        ({"CPUAlloc": 2, "AllocTRES": "gres/gpu=2,gres/gpu:a40=2"}, (2, 30, 256000, 0)),
        ({"CPUAlloc": 2, "AllocTRES": "gres/gpu:a40=3"}, (1, 30, 256000, 0)),
        ({"CPUAlloc": 2, "CfgTRES": "cpu=32"}, (None, 30, 256000, None)),
        ({"CPUAlloc": 2, "CfgTRES": "cpu=32", "GresUsed": "gpu:a40:2(IDX:0,2),shard:9"}, (2, 30, 256000, 0)),
        ({"Gres": "gpu:4,shard:a40:16,mps:400", "GresUsed": "gpu:(null):3(IDX:0-2)"}, (1, 32, 256000, 0)),
        ({"Gres": "gpu:3g.40gb:8(S:0,1),gpu:1g.10gb:16(S:0-1)"}, (24, 32, 256000, 0)),
        ({"Gres": "(null)", "CfgTRES": "cpu=32", "CPUAlloc": 32}, (0, 0, 256000, 0)),
        ({"RealMemory": 1}, (4, 32, None, 0)),
        ({"CPUAlloc": "N/A"}, (4, None, 256000, None)),
        ({"State": None}, (None, None, None, None)),
        ({"State": "IDLE+CLOUD+POWERED_DOWN"}, (4, 32, 256000, 0)),
        ({"Comment": "was NodeName=old MemSpecLimit=9"}, (4, 32, 256000, 0)),
        *(({"State": state}, (0, 0, 0, 0)) for state in ("IDLE+DRAIN", "DOWN", "IDLE*", "MIXED+PLANNED")),
    ],
)
def test_what_a_new_job_can_get(changes, expected):
    assert figures(read(**changes)) == expected
    assert figures(parse_nodes(node(**changes).replace("\n", " "), "one line")[0]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("23.02_guide_mixed", (3, 8, 279240, 0)),
        ("23.02_guide_locked", (4, 0, 25000, 4)),
        ("19.05_no_memory_accounting", (1, 30, 92000, 0)),
        ("20.11_gpus_full", (0, 46, 189643, 0)),
        ("21.08_details", (7, 28, 512000, 0)),
        ("24.05_drained", (0, 0, 0, 0)),
        ("24.11_two_types_oneline", (4, 32, 15867, 0)),
    ],
)
def test_real_records(shared, capsys, name, expected):
    main(["advise", "--from", str(shared / f"slurm/node_{name}.txt"), "--json"])
    (found,) = json.loads(capsys.readouterr().out)["nodes"]
    assert (
        tuple(found[key] for key in ("free_gpus", "free_cpus", "free_memory_mib", "locked_gpus")) == expected
    )


def test_two_jobs_start_and_a_smaller_request_lets_three(tmp_path, capsys):
    sizes = {"CPUEfctv": 56, "CPUAlloc": 48, "RealMemory": 1025000, "AllocMem": 745760}
    (file := tmp_path / "nodes.txt").write_text(node("t1024n4", **sizes, AllocTRES="gres/gpu=1"))
    main(["advise", "--from", str(file), "--gpus", "1", "--cpus", "2", "--mem", "100G"])
    said = capsys.readouterr().out
    assert "14 CPUs" in said and "t1024n4: 2 jobs start, and the next waits for memory" in said
    assert "--gpus 1 --cpus 2 --mem 90G: 3 jobs start" in said


def test_text_without_a_record_is_refused():
    with pytest.raises(UserError, match="no NodeName= record"):
        parse_nodes("   Gres=gpu:1g.10gb:16\n", "file")


def test_stranding_whole_cores_and_types():
    assert place(Request(1, 32, 1024), read()).stranded_by_one == 3
    assert place(Request(1, 16, 1024), read()).stranded_by_all == 2
    assert place(Request(1, 3, 1024), read(CPUAlloc=26, ThreadsPerCore=2)).jobs == 1
    mixed = read(Gres="gpu:a40:2,gpu:a100:2", GresUsed="gpu:a40:2(IDX:0-1),gpu:a100:1(IDX:2)")
    assert [place(Request(1, 1, 1024, kind), mixed).jobs for kind in ("a40", "a100", "h100")] == [0, 1, 0]


@given(st.integers(0, 32), st.integers(0, 256000), st.integers(0, 4), st.integers(1, 4), st.integers(1, 64))
def test_a_proposal_starts_and_leaves_every_other_gpu_usable(cpus, memory, used, gpus, wanted):
    busy = read(CPUAlloc=cpus, AllocMem=memory, AllocTRES=f"gres/gpu={used}")
    proposal = propose(Request(gpus, wanted, 200_000), [busy])
    if 32 - cpus >= 4 - used >= gpus and memory < 240_000:
        assert proposal
    if proposal:
        request = proposal[0]
        left = (4 - used - gpus, 32 - cpus - request.cpus, 256000 - memory - request.memory_mib)
        assert min(left) >= 0 and (left[0] == 0 or min(left) > 0) and request.cpus <= 8 * gpus


def test_units():
    times = ("90", "48:00", "1:00:01", "2-3", "1-0:30", "1-00:00:00")
    assert [parse_time(text) for text in times] == [90, 48, 61, 3060, 1470, 1440]
    assert [parse_memory(text) for text in ("512", "100G", "1.5t", "2GB")] == [512, 102400, 1572864, 2048]
    for parse, text in ((parse_time, "0"), (parse_time, "2h"), (parse_memory, "0"), (parse_memory, "-1G")):
        with pytest.raises(UserError):
            parse(text)
