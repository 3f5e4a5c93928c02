"""Reports on models and runs: inspection, HTML, JUnit and figures."""
