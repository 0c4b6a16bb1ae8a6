"""The files of a converted model, and the readers of all that earlier releases wrote."""
