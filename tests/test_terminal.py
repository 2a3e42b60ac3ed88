import pytest

from lora_ffn.terminal import counted, shortened


@pytest.mark.parametrize("length", [240, 241, 360])
def test_a_text_that_is_only_a_little_too_long_stays_whole(length):
    assert shortened("x" * length, 240) == "x" * length


def test_a_long_text_keeps_its_ends_and_says_what_is_missing():
    assert shortened("ab" + "x" * 2000 + "yz", 4) == "ab … 2,000 characters … yz"


def test_counts_are_written_in_full():
    assert [counted(number, "step") for number in (1.0, 2.5, 1_234_567)] == ["1 step", "2.5 steps", "1,234,567 steps"]
