"""The times that a cron line names, against a reading of the rules minute by minute."""

import itertools
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings, strategies as st

from perdure.server.config.timetable import Timetable, checked_cron
from tests.support.schedule_fixtures import at

CLOCK_CHANGES = [
    ("Europe/Oslo", "2030-03-31T01:00Z"),
    ("Europe/Oslo", "2030-10-27T01:00Z"),
    ("America/New_York", "2030-11-03T06:00Z"),
    ("America/Santiago", "2030-09-08T04:00Z"),  # Midnight is skipped.
    ("America/Santiago", "2030-04-07T03:00Z"),
    ("Australia/Lord_Howe", "2030-04-06T15:00Z"),  # By half an hour.
    ("Australia/Lord_Howe", "2030-10-05T15:30Z"),
]
MINUTES = {"0": [0], "30": [30], "15,45": [15, 45], "*/20": [0, 20, 40]}
HOURS = {"0": [0], "1": [1], "2": [2], "23": [23], "1-3": [1, 2, 3], "*/2": range(0, 24, 2)}
HOURS |= dict.fromkeys(("*", "0-23"), range(24))


def by_the_rules(minutes, hours, zone, start, end):
    """An hourly line follows the wall clock as it is. Any other fires when that first reaches its time."""
    reached = None
    for time in range(int(start), int(end), 300):
        wall = datetime.fromtimestamp(time, ZoneInfo(zone)).replace(tzinfo=None)
        passed = [wall]
        if len(hours) < 24 and reached:
            passed = [wall - timedelta(minutes=back) for back in range(0, 65, 5)]
            passed = [each for each in passed if each > reached]
        reached = max(reached or wall, wall)
        if any(each.minute in minutes and each.hour in hours for each in passed):
            yield time


@settings(max_examples=150)
@given(
    st.sampled_from(CLOCK_CHANGES),
    st.sampled_from(sorted(MINUTES)),
    st.sampled_from(sorted(HOURS)),
    st.integers(-7200, 7200),
)
def test_from_any_moment_near_a_clock_change_the_times_are_those_of_the_rules(change, minute, hour, offset):
    zone, moment = change[0], at(change[1]) + offset
    end = at(change[1]) + 6 * 3600
    expected = list(by_the_rules(MINUTES[minute], HOURS[hour], zone, end - 12 * 3600, end))
    times = Timetable(f"{minute} {hour} * * *", timezone=zone)

    assert list(itertools.takewhile(end.__gt__, times.after(moment))) == [t for t in expected if t > moment]
    if come := [time for time in expected if time <= moment]:
        assert times.latest(3, come[0], moment) == come[-3:]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("2030-03-30T12:00Z", ["2030-03-31T03:00+02:00", "2030-04-01T02:30+02:00"]),
        ("2030-10-26T12:00Z", ["2030-10-27T02:30+02:00", "2030-10-28T02:30+01:00"]),
        ("2030-10-27T02:15+01:00", ["2030-10-28T02:30+01:00", "2030-10-29T02:30+01:00"]),
    ],
    ids=["skipped", "repeated", "asked in the repeated hour"],
)
def test_half_past_two_in_oslo(after, expected):
    times = Timetable("30 2 * * *", timezone="Europe/Oslo").after(at(after))

    assert list(itertools.islice(times, 2)) == list(map(at, expected))


@pytest.mark.parametrize(("times", "step_s"), [(Timetable("* * * * *"), 60), (Timetable(every_s=1), 1)])
def test_the_latest_times_after_fifty_years_are_found_without_going_through_them(times, step_s):
    now = at("2080-01-01T00:00Z")

    assert times.latest(2, at("2030-01-01T00:00Z"), now + 0.5) == [now - step_s, now]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 30 7 * * 1-5", "five fields .* This has 6"),
        ("@daily", "five fields"),
        ("", "five fields"),
        ("60 7 * * *", "the minute field cannot be '60'. It takes 0 to 59"),
        ("0 7:30 * * *", "the hour field"),
        ("*/0 * * * *", "the minute field"),
        ("0 0 ? * MON", "the day-of-month field"),
        ("0 0 * * 5L/2", "the day-of-week field"),
        ("0 0 * * FRI-MON", "the day-of-week field.* A range runs upwards"),
        ("*/90 * * * *", "the minute field .* starts again after 60. Use every_s"),
        ("0 */36 * * *", "the hour field .* starts again after 24"),
        ("0 0 30 2 *", "a date that never comes"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(line, cause):
    with pytest.raises(ValueError, match=cause):
        checked_cron(line)


@given(st.lists(st.text("*/,-#LW0123579", min_size=1, max_size=4) | st.just("*"), min_size=5, max_size=5))
def test_a_line_that_is_accepted_has_times_and_words(fields):
    try:
        times = Timetable(checked_cron(" ".join(fields)), timezone="Europe/Oslo")
    except ValueError:
        return
    assert times.next_after(now := at("2030-01-01T00:00Z")) > now and times.describe()
