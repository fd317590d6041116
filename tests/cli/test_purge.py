def test_with_no_ledger_it_says_how_to_name_one(run, home):
    status, _, error = run("purge")
    assert (status, "there is no ledger at" in error, list(home.iterdir())) == (2, True, [])
