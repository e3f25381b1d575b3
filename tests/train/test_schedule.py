from scident.train import ROUND, Schedule


def run(schedule, met=lambda step: True):
    """Follow a loss that stops falling at step 500."""
    step = 0
    while step < schedule.end:
        step += ROUND
        schedule.observe(step, 1000 - min(step, 500), met(step))
    return step


def test_it_stops_after_a_stall_with_the_learning_rate_cooled():
    schedule = Schedule(20_000)
    end = run(schedule)
    assert 500 < schedule.stalled_at < end < 2000
    assert schedule.lr_factor(500) == 1
    assert schedule.lr_factor(end - 1) < 0.01


def test_known_axes_end_a_run_sooner_and_cool_it_for_longer():
    quick, usual = Schedule(20_000, quick=True), Schedule(20_000)
    run(quick), run(usual)
    assert 500 < quick.stalled_at < usual.stalled_at
    assert quick.lr_factor(int(0.6 * quick.end)) < usual.lr_factor(int(0.6 * usual.end)) == 1


def test_it_waits_for_the_constraints_but_not_for_ever():
    usual, late = run(Schedule(20_000)), run(Schedule(20_000), lambda step: step >= 1200)
    assert usual < 1200 < late < run(Schedule(20_000), lambda step: False) < 5000


def test_it_finishes_a_pass_over_the_cells_first():
    assert run(Schedule(20_000, min_steps=4000)) > 4000
    assert run(Schedule(20_000, min_steps=4000, quick=True)) == 4000


def test_without_early_stopping_it_takes_every_step():
    assert run(Schedule(5000, early_stopping=False)) == 5000


def test_even_a_short_run_optimises_the_full_kl_term():
    assert Schedule(20).kl_weight(0) < Schedule(20).kl_weight(10) == 1
