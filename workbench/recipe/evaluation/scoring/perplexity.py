from .likelihood import likelihood

assess = likelihood
