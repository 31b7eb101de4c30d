"""The files that a run of evals leaves: niceeval artifacts and JUnit XML."""
