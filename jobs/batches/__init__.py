"""A batch is a named set of rows. Each row has one current job, in the batch's own lane."""
