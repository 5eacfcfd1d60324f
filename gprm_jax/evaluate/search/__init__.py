"""Test-time search: a policy proposes solutions, and the judge picks."""
