name: function
