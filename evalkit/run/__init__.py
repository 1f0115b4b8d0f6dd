"""Running a measure: its one lifecycle, and the runner that resumes work and shares it among ranks."""
