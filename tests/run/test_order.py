from minirlhf.seeds import rollout_rows, step_rows


def test_each_epoch_takes_every_row_once_in_a_new_order():
    steps = [step_rows(10, 4, 0, step) for step in range(6)]
    first, second = ([row for step in epoch for row in step] for epoch in (steps[:3], steps[3:]))
    assert [*map(len, steps)] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == [*range(10)] and first != second
    assert step_rows(10, 4, 1, 0) != steps[0]
    assert [row for number in range(5) for row in rollout_rows(10, 4, 0, number)] == first + second
