from avgtasks.discovery.steps import steps_of


def test_a_hash_sign_in_a_name_is_not_taken_for_a_number():
    assert steps_of(["run_1.pt", "run_2.pt", "run_#.pt"]) == [1, 2, None]
