"""Constants that the dataset, its parsers and its readers share."""

RECIPE_SUFFIX = ".recipe.json"
# Appended to each error message that recommends a read option.
RECIPE_HINT = (
    f"To keep an option for every command: workbench convert DATA OPTION --out NAME{RECIPE_SUFFIX}"
)
