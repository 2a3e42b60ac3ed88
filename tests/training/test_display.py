from lora_ffn.training.display import advance, progress_bar


def test_the_time_left_ignores_the_first_step_and_holds_for_slow_ones():
    bar = progress_bar(total=10, done=4)
    for now, left in [(5000, None), (5600, "0:40:00"), (6200, "0:30:00")]:
        bar.get_time = lambda now=now: now
        assert advance(bar) == left
