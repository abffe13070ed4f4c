from tests.faults import FAULTS, ROOT


def test_each_fault_still_has_one_place_to_be_planted():
    source = {fault: (ROOT / "energy_models" / fault.file).read_text(encoding="utf-8") for fault in FAULTS}
    assert [fault.name for fault, text in source.items() if text.count(fault.right) != 1] == []
