"""The rows as the model gets them: the check of all of them before a launch, and single ones to look at.

`client` and `findings` serve the planner. The other modules run the script's own code, in the helper.
"""
