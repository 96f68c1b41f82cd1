# Every benchmark at toy sizes.
scales: [quick]
