from rewrites.errors import quoted


def test_a_list_of_names_is_short_however_many_and_long_they_are():
    text = quoted([f"{number}{';fused/node' * 500};end" for number in range(1000)])
    assert len(text) < 400
    assert text.startswith("'0;fused/") and text.endswith(";end' and 997 more")
