"""The tour with the real local model, installed from a wheel and from a git URL."""

import subprocess

import pytest

from tests.install.tour import LAST_WORDS, Tour

pytestmark = [pytest.mark.live, pytest.mark.timeout(3600)]


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_tour_ends_well_with_the_real_model(source, request, open_dir):
    tour = Tour(request.getfixturevalue(source), open_dir)
    done = subprocess.run(tour.command, stdin=subprocess.DEVNULL, capture_output=True, **tour.options)
    print(done.stdout, done.stderr)

    assert done.returncode == 0 and LAST_WORDS in done.stdout
    assert "Still here" in tour.written()["hello.txt"]
    assert "data" not in tour.files_left()
