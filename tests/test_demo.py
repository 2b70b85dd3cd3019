from nbtensor._cli import demo


def test_the_demo_reaches_97_percent(capsys):
    assert demo.run() >= 0.97
    assert "quantized to int8" in capsys.readouterr().out
