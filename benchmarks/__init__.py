"""Speed and memory against other libraries, as ratios measured in one run. See docs/performance.md."""
