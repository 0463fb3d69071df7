"""Has the ranks check each other's arithmetic, and undoes what a wrong one may have spoiled."""
