import pytest

from farm.config import select
from farm.core.lab.device import Backend, Device, Inventory

LAB = Inventory(
    (
        Device("orin-1", backend=Backend.CUDA, pool="orin", labels={"rack": "a"}),
        Device("orin-2", backend=Backend.CUDA, pool="orin", enabled=False, origin="lab.yaml:9"),
        Device("pi-1", labels={"rack": "b"}),
        Device("pi-2", labels={"rack": "a"}, site="shed"),
    )
)


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ([], "orin-1 pi-1 pi-2"),
        (["pi-2"], "pi-2"),
        (["*-1"], "orin-1 pi-1"),
        (["pi-[1:2]"], "pi-1 pi-2"),
        (["orin"], "orin-1"),
        (["pool=orin"], "orin-1"),
        (["backend=CUDA"], "orin-1"),
        (["site=shed"], "pi-2"),
        (["rack=a"], "orin-1 pi-2"),
        (["pi-2, orin", "rack = a"], "orin-1 pi-2"),
    ],
)
def test_selects_in_the_files_order(selectors, names):
    assert [device.name for device in select(LAB, selectors)] == names.split()


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("pi-1,zzz", 'no device matches "zzz"; devices: orin-1, orin-2, pi-1, pi-2; pools: orin'),
        ("orni", 'did you mean "orin"?'),
        ("", 'no device matches ""'),
        ("rack=c", "rack is one of a, b"),
        ("room=1", "select by name, pool, backend, site, rack"),
        ("orin-2", 'lab.yaml:9: device "orin-2" is disabled'),
    ],
)
def test_no_match_says_what_exists(refusal, selector, message):
    assert message in refusal(select, LAB, [selector])


def test_nothing_to_select(refusal):
    assert "farm add" in refusal(select, Inventory(()), [])
    assert "disabled" in refusal(select, Inventory(LAB.devices[1:2]), [])
