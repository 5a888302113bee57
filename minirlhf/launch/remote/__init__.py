"""What all three launchers share: ssh, rsync, a job's files and tokens, and its results. No torch."""
