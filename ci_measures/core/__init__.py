"""What every formula shares: the two array libraries, the base of the pytrees, argument checks and the ridge solver."""
