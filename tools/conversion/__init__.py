"""What convert.py is made of: reading, dates, units, grids, stations and export."""
