"""What every stage needs: settings, jobs, devices, run folders, files and their migration."""
