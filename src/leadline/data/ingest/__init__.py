"""The steps from opened files to a market that are the same for every vendor: survey, select, merge, convert."""
