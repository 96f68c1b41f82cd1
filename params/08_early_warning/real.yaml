# The monitor on Montgomery County's 911 calls, with the real surge of 24 February 2016.
calls: montgomery
timezone: America/New_York
trials: 1000
scenario_trials: 100
flood_sizes: [4, 8, 12, 16, 24, 40]
cluster_sizes: [4, 5, 6, 7, 8, 12]
dictionary_size: 2000
steady_fits: 20
surge_day: "2016-02-24"
