from avgtasks.discovery.steps import steps_of


def test_a_hash_sign_in_a_name_is_not_taken_for_a_number():
    assert steps_of(["net_1.pt", "net_2.pt", "net_#.pt"]) == [1, 2, None]
