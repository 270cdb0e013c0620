"""What a call asks for, checked: its arguments, modes, plan and fills."""
