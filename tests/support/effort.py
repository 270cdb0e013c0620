"""How many examples the property-based tests try. `--hypothesis-profile` scales them all."""

from hypothesis import HealthCheck, settings

for name, count in {"quick": 12, "full": 60, "deep": 2000}.items():
    settings.register_profile(
        name,
        derandomize=True,
        deadline=None,
        max_examples=count,
        report_multiple_bugs=False,
        # Our fixtures choose a setting, which holds for every example alike.
        suppress_health_check=list(HealthCheck),
    )
settings.load_profile("full")


def examples(share):
    """Makes a test try this multiple of the profile's number of examples."""
    return settings(max_examples=max(3, round(share * settings().max_examples)))
