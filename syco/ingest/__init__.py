"""Study file -> conversations -> prefix tree -> model -> blocks."""
