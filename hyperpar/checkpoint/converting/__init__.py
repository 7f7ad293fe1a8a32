"""The stages of a conversion: choosing the source's names, applying rules, and putting the result in place."""
