# Every race at toy sizes.
scales: [quick]
