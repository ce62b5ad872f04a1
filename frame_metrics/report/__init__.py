"""The configuration, builder, data model, findings and JSON format of reports."""
