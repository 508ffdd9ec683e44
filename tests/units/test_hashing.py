from avgtasks.utils.hashing import hash_of


def test_the_hash_of_a_value_never_changes_since_it_is_stored():
    expected = "4bdd1387ae6ab838cf1838141611ceaa17baaf9695889e519f11da3681bdbe9a"
    assert hash_of(["8-1-2-3", ("é", b"\0", 1.5, None)]) == expected
