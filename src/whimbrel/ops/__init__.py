"""The op families that models call, as abstract classes, and the data that the ops take."""
