"""The `frame-metrics` command. Its console script is `frame_metrics_launcher.main`."""
