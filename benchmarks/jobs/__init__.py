"""One module for each group of jobs, with `cases(bench)`."""
