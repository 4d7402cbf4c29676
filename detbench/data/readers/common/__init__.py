"""What the readers share: shapes, labelled images, and the files of an export."""
