"""DeepSpeed's JSON config: imported as a spec, and exported from a job."""
